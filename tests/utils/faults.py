"""Makes functions of the package fail, to show that no failure reaches the application."""

import contextlib
import inspect


@contextlib.contextmanager
def break_function(function):
    """Makes the function's own body raise, leaving any guard around it in place."""
    free_variables = function.__code__.co_freevars  # the new body must close over as many
    names = ", ".join(free_variables)
    source = f"def outer({names}):\n return lambda *a, **k: ([{names}], 1 / 0)"
    exec(source, namespace := {})
    original, function.__code__ = function.__code__, namespace["outer"](*free_variables).__code__
    try:
        yield
    finally:
        function.__code__ = original


def list_request_functions(*modules):
    """The functions that run during a request: all but those that install or undo patches."""
    values = [value for module in modules for value in vars(module).values()]
    values += [it for owner in values if inspect.isclass(owner) for it in vars(owner).values()]
    functions = {inspect.unwrap(value) for value in values if inspect.isfunction(value)}
    excluded_prefixes = ("patch", "_patch", "_wrap", "_release_schedules", "__annotate")
    return sorted(
        (
            function
            for function in functions
            if function.__module__ in {module.__name__ for module in modules}
            and not function.__name__.startswith(excluded_prefixes)
        ),
        key=lambda function: function.__qualname__,
    )
