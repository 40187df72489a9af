"""The owner of this process's state: settings, running requests, devices, exporters and hooks.

A client belongs to one process id. A forked child builds its own at its first use, also after a
fork from C that runs none of Python's hooks.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from os import getpid
from typing import Any, NamedTuple

from otel_llmstats import config
from otel_llmstats.active_requests import ActiveRequests
from otel_llmstats.destinations import Destinations, Providers
from otel_llmstats.device.devices import DeviceRegistry
from otel_llmstats.device.gauges import DeviceObserver
from otel_llmstats.device.poller import Poller
from otel_llmstats.device.regions import RegionReader
from otel_llmstats.device.timeline import TimelineReader
from otel_llmstats.hooks import exit as exit_hook
from otel_llmstats.hooks import fork, garbage_collection, signals
from otel_llmstats.metrics.application import reset_application_meters
from otel_llmstats.metrics.observers import Observer, Observers
from otel_llmstats.pipeline import Pipeline
from otel_llmstats.provider_calls import ProviderCalls
from otel_llmstats.resources import service
from otel_llmstats.utils import errors, stderr, threads

EXIT_TIMEOUT_S = 20  # reached only while a slow collector keeps accepting a backlog
EXIT_DEVICE_TIMEOUT_S = 0.5
_START_TIMEOUT_S = 30


class Options(NamedTuple):
    """What the application chose, which a forked child inherits."""

    settings: config.Settings | None = None  # None to read the environment at first use
    providers: Providers = Providers()


class Client:
    def __init__(self, options: Options) -> None:
        self.pid = getpid()
        self.options = options
        self.is_started = False  # true while destinations are connected and hooks are installed
        self.is_disabled = False
        self.active_requests = ActiveRequests()
        self.observers = Observers(self.active_requests)
        self.poller = Poller()
        self.pipeline = Pipeline(
            Destinations(self.observers), self.active_requests, ProviderCalls(self.poller)
        )
        self.devices = DeviceRegistry()
        self.regions = RegionReader(self.poller, self.pipeline.emit_timings)
        self.timelines = TimelineReader(self.poller)
        self.observers.sources[DeviceObserver] = DeviceObserver(self.devices)
        self._is_connected = False
        self._start_lock = threads.Lock()
        self._starting_thread: int | None = None

    def get_settings(self) -> config.Settings:
        settings = self.options.settings or config.read_settings()
        for problem in settings.problems:
            errors.warn_once(problem)
        return settings

    def get_observer[T: Observer](self, observer_class: Callable[[], T]) -> T:
        """This process's instance of the class, which is read at each metric collection."""
        sources: dict[Any, Any] = self.observers.sources
        observer: T = sources.get(observer_class) or sources.setdefault(
            observer_class, observer_class()
        )
        return observer

    @errors.capture_internal_exceptions
    def start(self) -> None:
        """Connects before the first measurement starts, so that no phase includes the imports."""
        if self._start_lock.acquire(blocking=False):
            self._starting_thread = threading.get_ident()
            try:
                self._install_hooks()
                if not self._is_connected:
                    self._connect()
            finally:
                self.is_started = True  # also after a failure, or every request would try again
                self._start_lock.release()
        elif self._starting_thread != threading.get_ident():
            # A native lock would block the greenlet that holds it; `time.sleep` yields to it.
            deadline = time.monotonic() + _START_TIMEOUT_S
            while not self.is_started and time.monotonic() < deadline:
                time.sleep(0.001)

    def configure(self, settings: config.Settings) -> None:
        self.options = self.options._replace(settings=settings)
        if self._is_connected and settings != self.pipeline.destinations.settings:
            self._install_hooks()
            self._connect()
        self.start()

    def set_providers(self, providers: Providers) -> None:
        if providers != self.options.providers:
            self.options = self.options._replace(providers=providers)
            if self._is_connected:
                self._connect()

    @contextlib.contextmanager
    def redirect(self, destinations: Destinations) -> Iterator[None]:
        """Emits only to `destinations` within the block, without connecting the usual ones."""
        previous = self._swap_destinations(destinations)
        was_connected, self._is_connected = self._is_connected, True
        try:
            yield
        finally:
            self._swap_destinations(previous).close()
            self._is_connected = was_connected
            self.is_started &= was_connected

    def flush(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        destinations = self.pipeline.destinations
        destinations.adopt_new_providers()
        is_drained = self.poller.drain(timeout_s, timeout_s / 2)
        is_accepted = destinations.flush(deadline)
        return stderr.flush_stderr(deadline - time.monotonic()) and is_drained and is_accepted

    def uninstall_hooks(self) -> None:
        """The next measurement installs them again."""
        self.is_started = False
        for hook in (signals, exit_hook, fork, garbage_collection):
            hook.uninstall()

    def end_measurements(self, timeout_s: float) -> None:
        self.pipeline.destinations.adopt_new_providers()
        for request in list(self.active_requests):
            request.abort()
        if not self.poller.drain(timeout_s, EXIT_DEVICE_TIMEOUT_S):
            self.timelines.abandon_incomplete()

    def exit(self, timeout_s: float, *, flushes_providers: bool) -> None:
        """Delivers all that was measured. It may run again, also while it is running."""
        deadline = time.monotonic() + timeout_s
        errors.call_safely(self.end_measurements, timeout_s / 3)
        self.pipeline.destinations.exit(deadline, flushes_providers=flushes_providers)
        stderr.flush_stderr(0.1)

    def _connect(self) -> None:
        self._is_connected = True
        destinations = Destinations(self.observers)
        destinations.connect(self.get_settings(), self.options.providers, _on_provider_adopted)
        self._swap_destinations(destinations).close()  # first, so that its port is free
        destinations.start()

    def _swap_destinations(self, destinations: Destinations) -> Destinations:
        """Returns the previous ones, which have received everything that had ended."""
        self.poller.drain(EXIT_TIMEOUT_S, EXIT_DEVICE_TIMEOUT_S)
        previous, self.pipeline.destinations = self.pipeline.destinations, destinations
        return previous

    def _install_hooks(self) -> None:
        settings = self.get_settings()
        self.is_disabled = settings.disabled
        if settings.disabled:
            return
        service.get_root_pid()  # now, while the ancestors are alive; a forked child inherits it
        stderr.start_writer_thread()
        fork.install(get_client)
        exit_hook.install(_on_exit, _on_os_exit)
        garbage_collection.install(self.pipeline.pauses)
        if settings.handle_sigterm:
            errors.call_safely(signals.install, _on_sigterm)
        else:
            signals.uninstall()

    def _at_fork_reinit(self) -> None:
        signals.uninstall()
        reset_application_meters()
        for exporter in self.pipeline.destinations.exporters:
            exporter._at_fork_reinit()


_client = Client(Options())
# Kept alive in a child, where their finalizers would call CUDA or close the parent's connections.
_inherited_clients: list[Client] = []


def get_client() -> Client:
    return _client if _client.pid == getpid() else _replace_inherited_client()


def get_started_client() -> Client:
    client = _client if _client.pid == getpid() else _replace_inherited_client()
    if not client.is_started:
        client.start()
    return client


def _replace_inherited_client() -> Client:
    global _client
    inherited, client = _client, Client(_client.options)
    if _client is inherited and inherited.pid != client.pid:  # no other thread was first
        _client = client
        _inherited_clients.append(inherited)
        errors.call_safely(inherited._at_fork_reinit)
    return _client


def _on_provider_adopted() -> None:
    exit_hook.register_first(_on_exit_before_providers)


@errors.capture_internal_exceptions
def _on_exit_before_providers() -> None:
    if _client.pid == getpid():
        _client.end_measurements(EXIT_TIMEOUT_S)


@errors.capture_internal_exceptions
def _on_exit(*, flushes_providers: bool = False) -> None:
    if _client.pid == getpid() and _client._is_connected:
        signals.wait_if_terminating()
        _client.exit(EXIT_TIMEOUT_S, flushes_providers=flushes_providers)
        signals.uninstall()  # its thread is about to stop
        signals.wait_if_terminating()


def _on_os_exit() -> None:
    _on_exit(flushes_providers=True)


@errors.capture_internal_exceptions
def _on_sigterm() -> None:
    _client.exit(signals.TERMINATION_TIMEOUT_S - 0.3, flushes_providers=True)
