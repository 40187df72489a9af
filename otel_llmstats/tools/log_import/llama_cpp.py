"""The runs in logs of llama.cpp's programs, of its server, and of llama-cpp-python."""

from __future__ import annotations

import re
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar, override

from otel_llmstats.integrations.llama_cpp.completion import PROVIDER, get_loaded_model_name
from otel_llmstats.records import Labels, LoadRecord, RequestRecord
from otel_llmstats.tools.log_import import crashes, llama_cpp_timings, programs
from otel_llmstats.tools.log_import.llama_cpp_timings import ORDER, Timings
from otel_llmstats.tools.log_import.reader import MAX_HELD, UNKNOWN_MODEL, Reader, Sink
from otel_llmstats.tools.log_import.scanner import Line

_SERVER_LOADS = b"load_model: loading model '"
_LOADER_READS = b"llama_model_loader: loaded meta data with"
_SERVER_FAILS = b"send_error: task id = "
_LEGACY_LOADER_READS = b": loading model from "  # until August 2023
_ASSERTION_FAILED = b"GGML_ASSERT"

_UPTIME = re.compile(r"(\d{1,7})\.(\d\d)\.(\d{3})\.(\d{3}) [DIWE] ")  # minutes to microseconds
_TASK = re.compile(r"\s*(\d{1,12})\b")
_PROMPT = re.compile(r"new prompt.*(?:n_prompt_tokens|task\.n_tokens) = (\d{1,12})")
_CONTEXT = re.compile(r"(?:n_past|n_tokens) = (\d{1,12}), truncated = 0")
_LOADER_PATH = re.compile(r" tensors from (.+) \(version ")
_LEGACY_PATH = re.compile(r"'(.+)' - please wait|(.+)")
_LEGACY_TASK = re.compile(r'(?:id_task|task_id)(?:=|":)(\d{1,12})')
_LEGACY_CACHED = re.compile(r'p0(?:=|":)(\d{1,12})')
_ASSERTION = re.compile(r"\(.*\) failed|: .+:\d+: ")
_PREFIX_MATCH = re.compile(r"(?:(\d{1,12}) )?prefix-match hit")


def _uptime_ns(line: Line) -> int | None:
    if not (stamp := _UPTIME.search(line.before)):
        return None
    minutes, seconds, milliseconds, microseconds = map(int, stamp.groups())
    return (((minutes * 60 + seconds) * 1000 + milliseconds) * 1000 + microseconds) * 1000


@dataclass
class _Task:
    """One request to the server, whose lines come in an order that depends on the version."""

    line_number: int
    launched_ns: int | None = None
    prompt_tokens: int | None = None
    context_tokens: int | None = None  # at the end: the prompt, and the output less its last
    over: bool = False
    timings: Timings | None = None
    timed_at: float = 0


@dataclass
class _Preamble:
    """What the lines before a block of timings say of its run."""

    task_id: int = -1
    cached_tokens: int | None = 0
    no_prefill: bool = False
    is_legacy_server: bool = False


class LlamaCppReader(Reader):
    TRIGGERS: ClassVar = {
        b"prompt eval time ": 4096,
        b": loading model ": 262_144,  # part of _SERVER_LOADS and _LEGACY_LOADER_READS
        _LOADER_READS: 65_536,
        _ASSERTION_FAILED: 0,
        _SERVER_FAILS: 4096,
    }

    def __init__(self, sink: Sink, model: str | None) -> None:
        super().__init__(sink, model)
        self.handlers = {
            b" time =": self._timing,
            b"| task ": self._task_line,
            b"Llama.generate: ": self._cache_hit,
            b": model loaded": self._server_loaded,
            _SERVER_LOADS: self._server_loading,
            _LOADER_READS: self._loader_reading,
            _SERVER_FAILS: self._task_failed,
            _LEGACY_LOADER_READS: self._on_legacy_load,
            _ASSERTION_FAILED: self._on_assertion_failed,
            b": error loading model": self._on_load_failed,
            # The server of early 2024.
            b"prompt eval time  ": self._on_legacy_prompt_timing,
            b"kv cache rm [p0, end)": self._on_legacy_cache_trim,
        }
        self.unsupported_program: programs.Program | None = None  # until the next model is read
        self._legacy_cached_tokens: dict[str, int] = {}  # by task id
        self._tasks: dict[int, _Task] = {}
        self._timings: Timings = {}
        self._timings_line = 0
        self._next = _Preamble()
        self._loading_ns: int | None = None
        self._model = UNKNOWN_MODEL
        self._model_unused = False
        self._failures_at_load = 0

    @override
    def end_log(self, unbroken_from: int) -> None:
        self._abandon_run()
        for task in self._tasks.values():
            if not (task.over or task.timings) and task.line_number >= unbroken_from:
                self._sink.skip(task.line_number, "a llama.cpp request that is cut off")
        self._forget_server()
        self._model, self._model_unused = UNKNOWN_MODEL, False
        self.unsupported_program = None

    @override
    def release(self, held_before: float) -> None:
        for task_id, task in list(self._tasks.items()):
            if task.timings and task.timed_at < held_before:
                self._add_task(task_id)

    @property
    def _labels(self) -> Labels:
        return Labels("text_completion", PROVIDER, self._given_model or self._model)

    def _name_model(self, path: str) -> None:
        self._model, self._model_unused = get_loaded_model_name("/" + path.replace("\\", "/")), True
        self.unsupported_program, self._failures_at_load = None, self._sink.failures
        self._sink.start_process(self._labels)

    def _forget_server(self) -> None:
        self.release(float("inf"))
        self._tasks.clear()
        self._legacy_cached_tokens.clear()
        self._loading_ns = None

    def _server_loading(self, line: Line) -> None:
        self._forget_server()
        self._name_model(line.after.rpartition("'")[0] or UNKNOWN_MODEL)
        self._loading_ns = _uptime_ns(line)

    def _server_loaded(self, line: Line) -> None:
        started_ns, ended_ns, self._loading_ns = self._loading_ns, _uptime_ns(line), None
        if started_ns is not None and ended_ns is not None and ended_ns > started_ns:
            self._add_load(started_ns, ended_ns)

    def _loader_reading(self, line: Line) -> None:
        if (path := _LOADER_PATH.search(line.after)) and not self._is_draft_load:
            self._name_model(path[1])

    @property
    def _is_draft_load(self) -> bool:
        """A second model that a process reads before its first run is a draft model."""
        return self._model_unused and self._sink.failures == self._failures_at_load

    def _on_legacy_load(self, line: Line) -> None:
        path = _LEGACY_PATH.match(line.after.strip())
        if path and line.before.endswith(("llama.cpp", "llama_model_load")):
            self._name_model(path[1] or path[2])

    def _on_assertion_failed(self, line: Line) -> None:
        if _ASSERTION.match(line.after):
            self._sink.add_failure(self._labels, crashes.ASSERTION_FAILURE)

    def _on_load_failed(self, line: Line) -> None:
        if line.before.endswith("llama_model_load"):
            labels = self._labels
            if not self._model_unused:  # the loader failed before it printed the path
                labels = labels._replace(model=self._given_model or UNKNOWN_MODEL)
                self._sink.start_process(labels)
            self._sink.add_failure(labels, "load_error", is_load=True)

    def _on_legacy_cache_trim(self, line: Line) -> None:
        """The first position that a task evaluates is its number of cached tokens."""
        task, position = _LEGACY_TASK.search(line.after), _LEGACY_CACHED.search(line.after)
        if task and position and len(self._legacy_cached_tokens) < MAX_HELD:
            self._legacy_cached_tokens.setdefault(task[1], int(position[1]))

    def _on_legacy_prompt_timing(self, line: Line) -> None:
        """That server used its prompt cache only on request, so the default count is 0."""
        task = _LEGACY_TASK.search(line.after)
        cached_tokens = self._legacy_cached_tokens.pop(task[1], 0) if task else 0
        self._next = _Preamble(cached_tokens=cached_tokens, is_legacy_server=True)
        self._timing(line)

    def _add_load(self, started_ns: int, ended_ns: int) -> None:
        if self._seen.add("load", self._model, started_ns, ended_ns):
            self._sink.add(LoadRecord(PROVIDER, self._labels.model, None, started_ns, ended_ns))

    def _cache_hit(self, line: Line) -> None:
        if found := _PREFIX_MATCH.match(line.after):
            self._next.cached_tokens = int(found[1]) if found[1] else None
        elif line.after.startswith("full prompt already cached"):
            self._next.cached_tokens, self._next.no_prefill = None, True

    def _task(self, line: Line) -> tuple[int, _Task] | None:
        if not (found := _TASK.match(line.after)):
            return None
        if len(self._tasks) > MAX_HELD:
            self._add_task(next(iter(self._tasks)))
        return int(found[1]), self._tasks.setdefault(int(found[1]), _Task(line.number, over=True))

    def _task_line(self, line: Line) -> None:
        if not (known := self._task(line)):
            return
        task_id, task = known
        if "print_timing" in line.before:
            self._next = _Preamble(task_id)
        elif "processing task" in line.after:
            self._add_task(task_id)
            self._tasks[task_id] = _Task(line.number, _uptime_ns(line))
        elif prompt := _PROMPT.search(line.after):
            task.prompt_tokens = int(prompt[1])
        elif "stop processing" in line.after:
            context = _CONTEXT.search(line.after)
            task.over, task.context_tokens = True, int(context[1]) if context else None
            if task.timings:
                self._add_task(task_id)

    def _task_failed(self, line: Line) -> None:
        if not (known := self._task(line)):
            return
        task_id, task = known
        task.over = True
        started_ns, ended_ns = task.launched_ns or 0, _uptime_ns(line) or 0
        timed = 0 < started_ns < ended_ns
        times_ns = (started_ns, ended_ns) if timed else (0, 0)
        record = RequestRecord(self._labels, None, *times_ns, "error", "task_error", timed=timed)
        self._add_run(record._replace(input_tokens=task.prompt_tokens), task_id, ended_ns)

    def _add_task(self, task_id: int) -> None:
        task = self._tasks.pop(task_id, None)
        if task and task.timings:
            input_tokens = task.prompt_tokens
            if input_tokens is None and task.context_tokens is not None:
                input_tokens = task.context_tokens - max(0, task.timings["eval"].tokens - 1)
            record = llama_cpp_timings.request(self._labels, task.timings, input_tokens)
            self._add_run(record, task_id, *task.timings.items())

    def _add_run(self, record: RequestRecord, *identity: Hashable) -> None:
        self._sink.runs_seen += 1
        self._sink.active_labels = self._labels
        self._model_unused = False
        if self._seen.add("run", *identity):
            self._sink.add(record)

    def _timing(self, line: Line) -> None:
        if not (parsed := llama_cpp_timings.parse(line.text)):
            return
        name, timing = parsed
        if self._timings.get(name) == timing and next(reversed(self._timings)) == name:
            return  # the same line again
        if name in self._timings or any(ORDER[other] > ORDER[name] for other in self._timings):
            self._abandon_timings()
        if not self._timings:
            self._timings_line = line.number
        self._timings[name] = timing
        if name == "total" and {"prompt", "eval"} <= self._timings.keys():
            self._end_timings()
        elif name == "total":
            self._abandon_run()

    def _end_timings(self) -> None:
        timings, preamble = self._timings, self._next
        self._timings, self._next = {}, _Preamble()
        # llama-cli prints its sampling time, and its total is valid even without the timers.
        is_untimed = not (timings["prompt"].length_ns or timings["eval"].length_ns)
        is_bench = is_untimed and "load" in timings and "sampling" not in timings
        if program := self.unsupported_program or (programs.UNTIMED if is_bench else None):
            self._sink.refuse(program)
            self._model_unused = False
            return
        if task := self._tasks.get(preamble.task_id):
            task.timings, task.timed_at = timings, time.monotonic()
            if task.prompt_tokens is not None or task.context_tokens is not None:
                self._add_task(preamble.task_id)
            return
        if load_ns := llama_cpp_timings.load_ns(timings):
            self._add_load(0, load_ns)
        elif "load" in timings:  # later runs repeat the false figure
            self._seen.add("load", self._model, 0, timings["load"].length_ns)
        is_cache_unknown = timings["eval"].from_server and not preamble.is_legacy_server
        cached = None if is_cache_unknown else preamble.cached_tokens
        input_tokens = None if cached is None else cached + timings["prompt"].tokens
        record = llama_cpp_timings.request(self._labels, timings, input_tokens)
        if preamble.no_prefill:  # its first token took no step
            record = record._replace(sequence_tokens=((record.decode_steps or 0) + 1,))
        self._add_run(record, *timings.items())

    def _abandon_timings(self) -> None:
        if self._timings.keys() & {"prompt", "eval"}:
            self._sink.skip(self._timings_line, "llama.cpp timings that are cut off")
        self._timings = {}

    def _abandon_run(self) -> None:
        if self._timings and (task := self._tasks.get(self._next.task_id)):
            task.over = True
        self._abandon_timings()
        self._next = _Preamble()
