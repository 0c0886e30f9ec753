"""Ends the long-running commands on a signal, or when a background thread fails."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from signal import SIG_DFL, SIGINT, SIGTERM, default_int_handler, signal
from threading import Event, ExceptHookArgs, Thread


@contextmanager
def run_until_interrupted() -> Iterator[ExitStack]:
    """Exit the block without a traceback on SIGINT or SIGTERM, and unwind the yielded stack."""
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        stack.callback(signal, SIGTERM, signal(SIGTERM, default_int_handler))
        yield stack


def install_stop_handlers() -> Event:
    """Return an event that SIGINT or SIGTERM sets. Repeating the signal kills the process, which is also safe."""
    stop_event = Event()

    def request_stop(signal_number: int, _frame: object) -> None:
        signal(signal_number, SIG_DFL)
        # From a thread: the handler may have interrupted `stop_event.wait`, which holds the event's lock.
        Thread(target=stop_event.set).start()

    for signal_number in (SIGINT, SIGTERM):
        signal(signal_number, request_stop)
    return stop_event


def exit_on_thread_error(failure: ExceptHookArgs) -> None:
    """End the process when an exception ends any thread. Install this as `threading.excepthook`.

    The main thread may be waiting for the failed one, so it is not unwound. Every command is safe to kill.
    """
    if failure.exc_type is not SystemExit:
        name = failure.thread and failure.thread.name
        logging.getLogger("volstream").critical("thread %s failed; exiting", name, exc_info=failure.exc_value)
        os._exit(1)
