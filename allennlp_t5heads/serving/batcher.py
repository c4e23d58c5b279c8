"""The one thread that runs the scheduler, and the orders that requests hand it."""

import asyncio
import queue
import threading
import time
from typing import Callable, Dict, List, Optional, Tuple

from allennlp_t5heads.decoding.jobs import Job
from allennlp_t5heads.decoding.scheduler import Scheduler
from allennlp_t5heads.serving.metrics import Metrics
from allennlp_t5heads.serving.readings import Form, Reading, placed


class Order:
    """One request in the batcher. `changed` is set when it has more to tell."""

    def __init__(self, readings: List[Reading], form: Form, arrival: float) -> None:
        self.readings, self.form, self.arrival = readings, form, arrival
        self.unfinished: Dict[Job, int] = {}  # each with the number of its text
        self.followed = [reading for reading in readings if reading.is_followed]
        self.changed = asyncio.Event()
        self.error: Optional[Exception] = None
        self.has_run = self.is_done = False


class Batcher:
    def __init__(self, scheduler: Scheduler, metrics: Metrics) -> None:
        self.scheduler, self._metrics = scheduler, metrics
        self._inbox: "queue.SimpleQueue[Optional[Tuple[Callable, Order]]]" = queue.SimpleQueue()
        self._orders: Dict[Order, None] = {}
        self._owners: Dict[Job, Order] = {}
        self._changed: List[Order] = []
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def submit(self, order: Order) -> None:
        self._inbox.put((self._enter, order))

    def cancel(self, order: Order) -> None:
        if not order.is_done:
            self._inbox.put((self._close, order))

    def _run(self) -> None:
        while True:
            try:
                while not (self._orders and self._inbox.empty()):
                    message = self._inbox.get()
                    if message is None:
                        return
                    message[0](message[1])
                    self._tell()
                    del message  # It would keep its order while the thread waits.
                self._step()
            except Exception as error:  # The step itself failed, as when memory has run out.
                for order in list(self._orders):
                    self._close(order, error)
            self._tell()

    def _enter(self, order: Order) -> None:
        self._orders[order] = None
        for number, reading in enumerate(order.readings, 1):
            self._metrics.source_tokens.inc(reading.source_tokens)
            for job in reading.jobs:
                self.scheduler.enter(job, order.changed)  # any key of its own
                self._owners[job], order.unfinished[job] = order, number
        if not order.unfinished:
            self._close(order)

    def _step(self) -> None:
        finished = self.scheduler.step()
        ran, now = [*self.scheduler.running, *finished], time.monotonic()
        if ran:
            self._metrics.steps.observe(len(ran))
        orders = dict.fromkeys(map(self._owners.__getitem__, ran))
        for job in finished:
            order = self._owners.pop(job)
            number = order.unfinished.pop(job)
            self._metrics.generated_tokens.inc(sum(len(output.tokens) for output in job.outputs))
            if job.error is not None and order.error is None:
                order.error = placed(job.error, number, len(order.readings))
        for order in orders:
            if not order.has_run:
                order.has_run = True
                self._metrics.first_token.observe(now - order.arrival)
            try:
                if order.followed and order.error is None:
                    self._follow(order)
            except Exception as error:  # One request's error touches no other.
                order.error = error
            if order.error is not None or not order.unfinished:
                self._close(order)

    def _follow(self, order: Order) -> None:
        for reading in order.followed:
            reading.follow(self.scheduler)
            if reading.followed.finish:  # A stop sequence may have come before the end.
                self._drop(order, reading.jobs)
        order.followed = [reading for reading in order.followed if not reading.followed.finish]
        if order.form.stream:
            self._changed.append(order)

    def _drop(self, order: Order, jobs: List[Job]) -> None:
        for job in jobs:
            if order.unfinished.pop(job, None):
                self._metrics.generated_tokens.inc(len(job.written.tokens))
                self.scheduler.cancel(job)
                del self._owners[job]

    def _close(self, order: Order, error: Optional[Exception] = None) -> None:
        self._drop(order, list(order.unfinished))
        self._orders.pop(order, None)
        order.error, order.is_done = order.error or error, True
        self._changed.append(order)

    def _tell(self) -> None:
        """One call for all, as each wakes the other thread."""
        if self._changed:
            self._loop.call_soon_threadsafe(_wake, self._changed)
            self._changed = []


def _wake(orders: List[Order]) -> None:
    for order in orders:
        order.changed.set()
