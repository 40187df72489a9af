"""Shows on stderr how far a benchmark has come."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rich import progress
from rich.console import Console

from otel_llmstats.tools.benchmark.plan import Event, Failed, Plan, Sampled, Started
from otel_llmstats.tools.tables import plain


def shown(events: Iterable[Event], plan: Plan, *, bar: bool) -> Iterator[Event]:
    """Passes the events through. A line for each case and, on a terminal, a bar for its runs."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    hidden = not (bar and console.is_terminal)
    display = progress.Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=hidden
    )
    task = display.add_task("", total=plan.loads or None)
    console.print(f"llmstats bench    loading {plain(plan.name)}")
    try:
        display.start()
        for event in events:
            if isinstance(event, Started):
                place = f"{plan.cases.index(event.case) + 1} of {len(plan.cases)}"
                console.print(f"llmstats bench    case {place}: {event.case.name}")
                display.reset(task, total=plan.repeat * len(plan.variants))
            elif isinstance(event, Sampled):
                display.advance(task)
            elif isinstance(event, Failed):
                console.print(f"llmstats bench    failed: {plain(event.error_type)}")
            yield event
    finally:
        if not hidden:
            display.stop()
