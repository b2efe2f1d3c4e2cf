"""A virtual clock, and processes that take turns under it.

Every callback of every event loop waits in one heap, ordered by virtual time. A simulated thread is
a real one, but runs only while the callback that resumed it waits for it to block again. So one
thing happens at a time, and the seed alone decides the order.
"""

import asyncio
import heapq
import itertools
import queue
import random
import threading
from collections import defaultdict, deque

_WAKE_SECONDS = 0.0005  # a thread that is woken runs within this time


class Killed(BaseException):
    """Unwinds a thread whose process has died."""


class World:
    current = None  # the one that is running

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.trace = []
        self.n_steps = 0
        self.processes = []
        self.thread = None  # the one that is running, if any
        self.crashes = []  # exceptions that a thread or a callback let out
        self.numbers = itertools.count()
        self.turn = _held_lock()  # released by a thread that blocks
        self._heap = []
        self._by_step = defaultdict(list)

    def log(self, text):
        self.trace.append(f"{self.now:10.6f}  {text}")

    def call_later(self, seconds, function, *arguments):
        """For what no process does, such as a fault or the arrival of a packet."""
        self.push(self.now + seconds, None, (function, arguments))

    def call_after_steps(self, n_steps, function):
        """Unlike a delay in seconds, this often falls between two steps of a brief exchange."""
        self._by_step[self.n_steps + n_steps].append(function)

    def push(self, when, process, handle):
        heapq.heappush(self._heap, (when, next(self.numbers), process, handle))

    def run(self, seconds, until=lambda: False):
        """Advance by this time at most. Returns whether the condition holds."""
        deadline, heap = self.now + seconds, self._heap
        while heap and heap[0][0] <= deadline and not until():
            when, _, process, handle = heapq.heappop(heap)
            if process and handle.cancelled():
                continue
            self.now = max(self.now, when)
            self.n_steps += 1
            for function in self._by_step.pop(self.n_steps, ()):
                self.call_later(0, function)
            if process is None:
                function, arguments = handle
                function(*arguments)
            elif process.is_frozen:
                process.overdue.append(handle)
            else:
                asyncio._set_running_loop(process)
                handle._run()
                asyncio._set_running_loop(None)
        return until()

    def close(self):
        for process in self.processes:
            process.kill()
        self.run(1)
        for process in self.processes:
            process.close()


class Process(asyncio.BaseEventLoop):
    """An event loop and some threads, which can be frozen or killed together."""

    def __init__(self, world):
        super().__init__()
        self.world = world
        self.is_frozen = self.is_dead = False
        self.overdue = []  # the callbacks that fell due while it was frozen
        self.threads = []
        self.coroutines = {}  # its asyncio tasks, as an ordered set
        world.processes.append(self)

    def freeze(self):
        self.is_frozen = not self.is_dead

    def thaw(self):
        self.is_frozen = False
        for handle in self.overdue:
            self.world.push(self.world.now, self, handle)
        self.overdue.clear()

    def kill(self):
        """Its code is left to unwind, which the network must keep from the others."""
        self.is_dead = True
        self.thaw()
        for task in self.coroutines:
            task.cancel()
        for thread in self.threads:
            thread.wake()

    def time(self):
        return self.world.now

    def call_soon(self, callback, *arguments, context=None):
        handle = asyncio.Handle(callback, arguments, self, context)
        self.world.push(self.world.now, self, handle)
        return handle

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *arguments, context=None):
        handle = asyncio.TimerHandle(when, callback, arguments, self, context)
        self.world.push(when, self, handle)
        return handle

    def create_task(self, coroutine, **options):
        task = asyncio.Task(coroutine, loop=self, **options)
        self.coroutines[task] = None
        task.add_done_callback(self.coroutines.pop)
        if self.is_dead:
            task.cancel()
        return task

    def call_exception_handler(self, context):
        if not self.is_dead:
            self.world.crashes.append(context.get("exception") or RuntimeError(context["message"]))


class Thread:
    def __init__(self, process, function):
        self.process, self._world = process, process.world
        self._turn = _held_lock()
        self._n_pauses = 0  # so that a second reason to end one pause does not end the next
        process.threads.append(self)
        threading.Thread(target=self._run, args=[function], daemon=True).start()
        self.wake()

    def wake(self, *_):
        delay = self._world.rng.random() * _WAKE_SECONDS
        self.process.call_later(delay, self._resume, self._n_pauses)

    def wait(self, seconds, until=lambda: False):
        """Block for this time at most. Whatever makes the condition true must call `wake`."""
        deadline = self._world.now + seconds
        while not self.process.is_dead and not until() and self._world.now < deadline:
            timer = self.process.call_at(deadline, self._resume, self._n_pauses)
            self._world.turn.release()
            self._turn.acquire()
            timer.cancel()
        if self.process.is_dead:
            raise Killed
        return until()

    def _resume(self, n_pauses):
        if n_pauses == self._n_pauses and self in self.process.threads:
            self._n_pauses += 1
            self._world.thread = self
            self._turn.release()
            self._world.turn.acquire()
            self._world.thread = None

    def _run(self, function):
        self._turn.acquire()
        try:
            function()
        except BaseException as error:
            self.process.call_exception_handler({"exception": error})
        self.process.threads.remove(self)
        self._world.turn.release()


def _held_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock


# What the production code calls in place of the standard library's clock and waits.


def monotonic():
    return World.current.now


def sleep(seconds):
    World.current.thread.wait(seconds)


class _Waited:
    def __init__(self, futures):
        self.done = [future for future in futures if future.done()]
        self.not_done = [future for future in futures if not future.done()]


def wait(futures, timeout):
    """As `concurrent.futures.wait`."""
    thread = World.current.thread
    for future in _Waited(futures).not_done:
        future.add_done_callback(thread.wake)
    thread.wait(timeout, lambda: all(future.done() for future in futures))
    return _Waited(futures)


class SimpleQueue:
    def __init__(self):
        self._items = deque()
        self._waiting = []

    def qsize(self):
        return len(self._items)

    def put(self, item):
        self._items.append(item)
        while self._waiting:
            self._waiting.pop().wake()

    def get(self, timeout=0):
        if not self._items:
            self._waiting.append(thread := World.current.thread)
            if not thread.wait(timeout, self.qsize):
                raise queue.Empty
        return self._items.popleft()


class Lock(SimpleQueue):
    def __init__(self):
        super().__init__()
        self.release()

    def acquire(self, timeout):
        try:
            return self.get(timeout)
        except queue.Empty:
            return False

    def release(self):
        self.put(True)
