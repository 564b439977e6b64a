"""Planning pages of records: in this process, or on the workers of a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain
from operator import attrgetter

from vstore.builder.options import Options
from vstore.builder.plan.outline import outline_of
from vstore.builder.plan.planner import make_plan
from vstore.builder.plan.stretches import Planned, Task
from vstore.builder.plan.totals import Totals
from vstore.builder.record_pages import PageSource
from vstore.builder.scan.sharing import RecordPool
from vstore.builder.workers import Workers, start_workers
from vstore.builder.write.compare import FileComparer
from vstore.schema.catalog import GribNaming, RecordPage
from vstore.schema.records import FileRecord
from vstore.storage.location import Location


class PagePlanning:
    """`answers` are those that the store remembers to questions about values."""

    def __init__(
        self,
        source_of: Callable[[RecordPage], PageSource],
        root: Location,
        options: Options,
        namings: Mapping[int, GribNaming],
        answers: Mapping[int, bool],
        workers: Workers,
    ) -> None:
        self._source_of, self._workers, self._pool = source_of, workers, RecordPool()
        self._root, self._options, self._namings = root, options, namings
        self.comparer = FileComparer(root, workers, dict(answers))
        self._loaded: dict[int, Sequence[FileRecord]] = {}
        # An update usually needs two plans: of the basis, and of the basis with the last page.
        self._cached = lru_cache(maxsize=2)(self._plan)

    def plan(self, pages: tuple[RecordPage, ...], totals: Totals) -> Planned:
        return self._cached(pages, totals)

    def _plan(self, pages: tuple[RecordPage, ...], totals: Totals) -> Planned:
        loaded = {p.content: own for p in pages if (own := self._loaded.get(p.content))}
        self._loaded = loaded
        for page in pages:
            if page.content not in loaded:
                loaded[page.content] = self._source_of(page).records(self._pool)
        records = sorted(chain.from_iterable(loaded.values()), key=attrgetter("path"))
        plan = make_plan(records, self._options, self.comparer, self._namings, totals)
        paths = {content: {record.path for record in own} for content, own in loaded.items()}
        return Planned(plan, outline_of(plan, self._options), paths)

    def run[R](self, tasks: Iterable[Task[R]], most: int | None = None) -> Iterator[R]:
        if not self._workers.cluster:
            yield from (task.function(self.plan(task.pages, task.totals)) for task in tasks)
            return
        rules = self._root, self._options, self._namings
        calls = (
            partial(_on_worker, task, self._sources(task), *rules, dict(self.comparer.known))
            for task in tasks
        )
        for result, answers in self._workers.cluster.in_order(calls, most):
            self.comparer.learn(answers)
            yield result

    def _sources[R](self, task: Task[R]) -> dict[RecordPage, PageSource]:
        return {page: self._source_of(page) for page in task.pages}


def _on_worker[R](
    task: Task[R],
    sources: Mapping[RecordPage, PageSource],
    root: Location,
    options: Options,
    namings: Mapping[int, GribNaming],
    answers: Mapping[int, bool],
) -> tuple[R, dict[int, bool]]:
    with start_workers(1, "") as workers:
        planning = PagePlanning(sources.__getitem__, root, options, namings, answers, workers)
        (result,) = planning.run([task])
        return result, planning.comparer.answers
