"""The workers of one build as the ranks of a process group. If one fails, hangs or goes its own way, all are ended."""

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
_GRACE_S = 2.0  # for the other ranks to fail in the same way, or for the one that is at fault to be heard
_PATIENCE_S = 3.0  # with a collective that a rank which has finished did not issue; it may only be asynchronous
_LOST_A_PEER = re.compile(r"gloo|NCCL|Connection (?:closed|reset)|Broken pipe|Dist(?:Network|Store|Backend)Error")
_WITHOUT_COLLECTIVES = (protocol.Compare, protocol.Finish)


class RankGroup(BuildGroup):
    """`root` is where the project's files are. A rank may stand still for `hang_s` while another waits."""

    def __init__(self, workers: Sequence[Worker], timeout_s: float, hang_s: float, root: Path) -> None:
        super().__init__(workers, timeout_s)
        self._workers, self._hang_s, self._root = workers, hang_s, root
        self._watches: list[RankWatch] = []
        self._over_nccl = False  # each rank then has a GPU of its own

    def _footprint(self, of_each: Sequence[int]) -> int:
        return max(of_each) if self._over_nccl else sum(of_each)

    def _for_each_rank(self, request: protocol.Prepare) -> list[protocol.Prepare]:
        assert request.membership
        notes = Path(tempfile.mkdtemp(dir=request.folder))
        self._watches = [RankWatch(worker, notes, self._root) for worker in self._workers]
        self._over_nccl = request.membership.backend == "nccl"
        port: int = self._workers[0].ask(protocol.OpenStore(), int, self.timeout_s)
        requests = []
        for rank, watch in enumerate(self._watches):
            (folder := Path(request.folder, f"rank-{rank}")).mkdir(exist_ok=True)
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

    def _parting(self, finished: Sequence[int] = ()) -> RankDivergence | None:
        for watch in self._watches:
            watch.read_journal()
        return rank_divergence.of_collectives([watch.journal for watch in self._watches], finished)

    def _supervise(self, futures: Sequence[Future[Any]], request: protocol.Request) -> None:
        """Returns once every rank has replied."""
        standstill = HangDetector(self._watches, self._hang_s, waiting_spins=self._over_nccl)
        while True:
            is_open = wait(futures, _POLL_S, FIRST_EXCEPTION).not_done
            if has_failed := any(future.done() and future.exception() for future in futures):
                wait(futures, _GRACE_S)
            replied = [rank for rank, future in enumerate(futures) if future.done() and not future.exception()]
            is_last_word = isinstance(request, protocol.Finish) or standstill.seconds > _PATIENCE_S
            if parting := self._parting(replied if is_last_word and not has_failed else ()):
                raise self._parted(parting)
            if has_failed:
                raise self._first_fault(futures)
            if not is_open:
                return
            waiting = [rank for rank in range(len(futures)) if rank not in replied]
            # A factory may load weights on one rank for as long as it likes.
            if standstill.is_a_hang(waiting) and not isinstance(request, protocol.Prepare):
                raise standstill.error(waiting)

    def _parted(self, parting: RankDivergence) -> WorkerError:
        message = f"{capital(name_ranks(sorted(parting.ranks), 0))} issue different collectives."
        place = next((step.location for step in parting.steps if step and step.location), None)
        worker = self._workers[parting.ranks[0]]
        refusal = protocol.WorkerFailure(kind="parted", message=message, location=place, parting=parting)
        return WorkerError(refusal, worker.name, worker.log.text())

    def _first_fault(self, futures: Sequence[Future[Any]]) -> BaseException:
        """The failure that the others follow from, with all ranks that have it."""
        errors = {rank: error for rank, future in enumerate(futures) if future.done() and (error := future.exception())}
        faults = {rank: error for rank, error in errors.items() if isinstance(error, WorkerError)}
        if len(faults) < len(errors):
            return next(error for rank, error in errors.items() if rank not in faults)
        first = min(faults.values(), key=lambda error: bool(_LOST_A_PEER.search(str(error))))
        ranks = [rank for rank, error in faults.items() if error.refusal == first.refusal]
        if first.kind in ("skip", "declaration"):
            return first
        message = f"{capital(name_ranks(ranks, len(futures)))}: {first}"
        refusal = dataclasses.replace(first.refusal, message=message, ranks=tuple(ranks))
        return WorkerError(refusal, re.sub(r", rank \d+", "", first.failure.phase), first.log)
