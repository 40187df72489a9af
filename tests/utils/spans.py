"""Reading captured spans."""


def seconds(span):
    return (span.end_time - span.start_time) / 1e9


def is_child(span, parent):
    return span.parent is not None and span.parent.span_id == parent.get_span_context().span_id


def usage(span):
    """Input tokens, output tokens and finish reasons; None where absent."""
    names = ("usage.input_tokens", "usage.output_tokens", "response.finish_reasons")
    return tuple(span.attributes.get(f"gen_ai.{name}") for name in names)
