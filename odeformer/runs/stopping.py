"""Turning SIGTERM, SIGHUP and Ctrl-C into a stop between two updates."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import lightning
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.multiprocessing.spawn import ProcessException

_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]
_ECHO_SECONDS = 1  # a wrapper such as `timeout` passes on a signal that we have had already


class Stopped(SystemExit):
    """Its status is the one that a shell gives a process which the signal ended."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class StopRequest:
    """Lightning puts the earlier handlers back when training is over.

    Attributes:
        number: That of the first signal, or 0.
    """

    def __init__(self) -> None:
        self.number = 0
        self._interrupted: float | None = None

    def listen_early(self, trainer: Any) -> None:
        """Until `listen`, Lightning's handler would wait for devices that got no signal."""
        if trainer.world_size > 1:
            trainer._signal_connector._sigterm_notifier_fn = self._note

    def listen(self, trainer: lightning.Trainer) -> None:
        """Lightning's own handler ends with status 0, and can hang among several devices."""
        _handle_with(self._note)
        if trainer.received_sigterm:
            self.number, trainer._signal_connector.received_sigterm = signal.SIGTERM, False
        self._speaks = trainer.is_global_zero

    def _note(self, number: int, _frame: object) -> None:
        self.number = self.number or number
        if number != signal.SIGINT:
            return
        if self._interrupted is None:
            self._interrupted = time.monotonic()
            if self._speaks:
                with suppress(OSError):  # `print` may be what the signal has interrupted
                    os.write(2, b"\nSaving after this update. Ctrl-C again stops at once.\n")
        elif time.monotonic() > self._interrupted + _ECHO_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def reporting_stops(trainer: lightning.Trainer, at_once: bool = False) -> Iterator[None]:
    """Around `trainer.fit`, so that a stop raises `Stopped` under every strategy.

    A trainer with nothing to save stops `at_once`.
    """
    launcher: Any = trainer.strategy.launcher
    received = []

    def pass_on(number: int, _frame: object) -> None:
        if at_once or not launcher.procs:
            raise Stopped(number)
        received.append(number)
        launcher.kill(signal.SIGTERM)

    only_waits = hasattr(launcher, "_start_method")  # as the first process of ddp_spawn does
    earlier = _handle_with(pass_on) if only_waits or at_once else {}
    try:
        yield
    except ProcessException as error:
        received += [n for n in _SIGNALS if getattr(error, "exit_code", None) == 128 + n]
        if not received:
            raise
        raise Stopped(received[0]) from None
    except SIGTERMException:  # Lightning's own, in a validation before the first update
        raise Stopped(signal.SIGTERM) from None
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise Stopped(signal.SIGINT) from None
        raise
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _handle_with(handler: Callable[[int, object], None]) -> dict[int, Any]:
    """The earlier handlers. A signal that is ignored, as under `nohup`, stays so."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    heeded = [n for n in _SIGNALS if signal.getsignal(n) not in (signal.SIG_IGN, None)]
    return {number: signal.signal(number, handler) for number in heeded}
