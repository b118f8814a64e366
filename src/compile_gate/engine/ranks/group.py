"""Runs the workers of one build as the ranks of a process group. If one fails, hangs or diverges, all are stopped."""

import dataclasses
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from compile_gate.engine.cases import rank_divergence
from compile_gate.engine.cases.builds import BuildGroup
from compile_gate.engine.ranks.hangs import HangDetector
from compile_gate.engine.ranks.watch import RankWatch
from compile_gate.engine.workers.process import Worker, WorkerError
from compile_gate.schema import protocol
from compile_gate.schema.measurement import RankDivergence
from compile_gate.text.wording import capital, name_ranks

_POLL_S = 0.5
_GRACE_S = 2.0  # after a failure, the wait for other ranks to fail alike, or for the one at fault to report
# How long to wait on a collective that a finished rank did not issue, because it may only be asynchronous.
_MISSING_COLLECTIVE_WAIT_S = 3.0
_LOST_A_PEER = re.compile(r"gloo|NCCL|Connection (?:closed|reset)|Broken pipe|Dist(?:Network|Store|Backend)Error")
_WITHOUT_COLLECTIVES = (protocol.Compare, protocol.Finish)


class RankGroup(BuildGroup):
    """A build whose workers are the ranks of one process group.

    `root` is the project's folder. A rank may make no progress for `hang_s` seconds while another waits for it.
    """

    def __init__(self, workers: Sequence[Worker], timeout_s: float, hang_s: float, root: Path) -> None:
        super().__init__(workers, timeout_s)
        self._workers = workers
        self._hang_s = hang_s
        self._root = root
        self._watches: list[RankWatch] = []
        self._over_nccl = False  # under NCCL, each rank has a GPU of its own

    def _footprint(self, worker_bytes: Sequence[int]) -> int:
        if self._over_nccl:
            return max(worker_bytes)
        return sum(worker_bytes)

    def _for_each_rank(self, request: protocol.Prepare) -> list[protocol.Prepare]:
        """Open the group's store, set up a watch on each rank, and return each rank's version of the request."""
        assert request.membership
        notes = Path(tempfile.mkdtemp(dir=request.folder))
        self._watches = [RankWatch(worker, notes, self._root) for worker in self._workers]
        self._over_nccl = request.membership.backend == "nccl"
        port: int = self._workers[0].ask(protocol.OpenStore(), int, self.timeout_s)
        requests = []
        for rank, watch in enumerate(self._watches):
            folder = Path(request.folder, f"rank-{rank}")
            folder.mkdir(exist_ok=True)
            membership = dataclasses.replace(
                request.membership,
                rank=rank,
                port=port,
                journal=str(watch.journal_file),
                stack=str(watch.stack_file),
                stack_pipe=str(watch.stack_pipe),
            )
            own = dataclasses.replace(
                request,
                membership=membership,
                folder=str(folder),
                device=f"cuda:{rank}" if self._over_nccl else request.device,
                trace_dir=None if rank else request.trace_dir,
            )
            requests.append(own)
        return requests

    def ask(self, request: protocol.Request, reply: Any, phase: str = "") -> list[Any]:
        """Send a request to all ranks at once, and return their replies.

        If that fails, the ranks that are still running are killed.
        """
        requests: Sequence[protocol.Request] = [request] * len(self._workers)
        if isinstance(request, protocol.Prepare):
            requests = self._for_each_rank(request)
        with ThreadPoolExecutor(len(requests)) as pool:
            futures = [
                pool.submit(worker.ask, own, reply, self.timeout_s, phase)
                for worker, own in zip(self._workers, requests, strict=True)
            ]
            try:
                if isinstance(request, _WITHOUT_COLLECTIVES):
                    wait(futures)
                self._supervise(futures, request)
            finally:
                for worker, future in zip(self._workers, futures, strict=True):
                    if not future.done():
                        worker.kill()
        return [future.result() for future in futures]

    def _divergence(self, finished: Sequence[int] = ()) -> RankDivergence | None:
        """Read the ranks' journals, and return where their collectives diverge, if they do."""
        for watch in self._watches:
            watch.read_journal()
        return rank_divergence.of_collectives([watch.journal for watch in self._watches], finished)

    def _supervise(self, futures: Sequence[Future[Any]], request: protocol.Request) -> None:
        """Wait until every rank has replied, and raise if a rank fails, diverges or hangs."""
        hang_detector = HangDetector(self._watches, self._hang_s, waiting_spins=self._over_nccl)
        while True:
            not_done = wait(futures, _POLL_S, FIRST_EXCEPTION).not_done
            has_failed = any(future.done() and future.exception() for future in futures)
            if has_failed:
                wait(futures, _GRACE_S)
            replied = [rank for rank, future in enumerate(futures) if future.done() and not future.exception()]
            replies_are_final = (
                isinstance(request, protocol.Finish) or hang_detector.seconds > _MISSING_COLLECTIVE_WAIT_S
            )
            finished = []
            if replies_are_final and not has_failed:
                finished = replied
            divergence = self._divergence(finished)
            if divergence:
                raise self._divergence_error(divergence)
            if has_failed:
                raise self._first_failure(futures)
            if not not_done:
                return
            waiting = [rank for rank in range(len(futures)) if rank not in replied]
            # Hangs are not reported while preparing, because a factory may take any time to load weights on one rank.
            if hang_detector.is_a_hang(waiting) and not isinstance(request, protocol.Prepare):
                raise hang_detector.error(waiting)

    def _divergence_error(self, divergence: RankDivergence) -> WorkerError:
        """Return the error for ranks that issue different collectives."""
        message = f"{capital(name_ranks(sorted(divergence.ranks), 0))} issue different collectives."
        places = (step.location for step in divergence.steps if step and step.location)
        place = next(places, None)
        worker = self._workers[divergence.ranks[0]]
        worker_failure = protocol.WorkerFailure(kind="parted", message=message, location=place, divergence=divergence)
        return WorkerError(worker_failure, worker.name, worker.log.text())

    def _first_failure(self, futures: Sequence[Future[Any]]) -> BaseException:
        """Return the failure that caused the others, naming all ranks that failed in the same way."""
        faults: dict[int, WorkerError] = {}
        for rank, future in enumerate(futures):
            if not future.done():
                continue
            exception = future.exception()
            if isinstance(exception, WorkerError):
                faults[rank] = exception
            elif exception:  # the run was cancelled, or the gate itself raised
                return exception
        # A rank that only lost its connection to another is not the cause.
        first = min(faults.values(), key=lambda error: bool(_LOST_A_PEER.search(str(error))))
        ranks = [rank for rank, error in faults.items() if error.worker_failure == first.worker_failure]
        if first.kind in ("skip", "declaration"):
            return first
        message = f"{capital(name_ranks(ranks, len(futures)))}: {first}"
        worker_failure = dataclasses.replace(first.worker_failure, message=message, ranks=tuple(ranks))
        return WorkerError(worker_failure, re.sub(r", rank \d+", "", first.failure.phase), first.log)
