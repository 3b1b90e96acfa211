"""Uploads a rank's checkpoint files from a helper process, so that the HTTP client does not take the rank's GIL.

The rank only writes to a pipe. Each object is a series of frames, each preceded by its length: the URL, the pieces of
the content, and an empty frame. The helper answers with one line, which is empty or holds a `Failure`.
"""

import fcntl
import json
import os
import select
import signal
import struct
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import IO, Any

from titan.runtime.remote import PART_BYTES, Url, waiting_for_store
from titan.runtime.signals import STOP_SIGNALS
from titan.spec.errors import TitanError, error_from
from titan.spec.failure import Failure

_LENGTH = struct.Struct("<Q")


class Uploader:
    """The rank's side. The helper starts with the first upload, and ends with this object or this process."""

    def __init__(self) -> None:
        self._helper: subprocess.Popen[bytes] | None = None

    @contextmanager
    def writing(self, url: Url) -> Iterator[Callable[[Any], None]]:
        """Does what `Url.writing` does."""
        helper = self._helper = self._helper or self._start()
        pipe, answers, retry_s = helper.stdin, helper.stdout, url.retry_s or 0
        assert pipe and answers

        def send(frame: Any) -> None:
            with waiting_for_store(retry_s), suppress(BrokenPipeError):  # the missing answer will show that
                pipe.write(_LENGTH.pack(len(frame)))
                pipe.write(frame)
                pipe.flush()

        def write(data: Any) -> None:
            content = memoryview(data).cast("B")
            for start in range(0, len(content), PART_BYTES):
                send(content[start : start + PART_BYTES])

        try:
            send(json.dumps(asdict(url)).encode())
            yield write
            send(b"")
            with waiting_for_store(retry_s):
                answer = answers.readline()
            if not answer:
                cause = f"the process that uploads {url} ended with code {helper.wait()}"
                raise TitanError(cause, remedy="check dmesg for an out-of-memory kill")
            if answer.strip():
                raise error_from(Failure.from_json(answer.decode()))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._helper is not None:
            _end(self._helper)
        self._helper = None

    def _start(self) -> subprocess.Popen[bytes]:
        # A scheduler signals every process of a job, and the save must still finish. The helper inherits this mask.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            command = [sys.executable, "-P", "-m", __name__]
            helper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        weakref.finalize(self, _end, helper)
        if sys.platform == "linux" and helper.stdin:
            with suppress(OSError):  # a smaller pipe only wakes both sides more often
                fcntl.fcntl(helper.stdin, fcntl.F_SETPIPE_SZ, 1 << 20)
        return helper


def _end(helper: subprocess.Popen[bytes]) -> None:
    helper.kill()
    with suppress(BrokenPipeError), helper:  # closes its pipes, and waits for it
        pass


def _frames(pipe: IO[bytes]) -> Iterator[bytes]:
    """Yields frames up to the next empty one. If the pipe ends, so does this process, and the object never appears."""

    def read(count: int) -> bytes:
        if len(data := pipe.read(count)) < count:
            os._exit(0)
        return data

    while length := _LENGTH.unpack(read(_LENGTH.size))[0]:
        yield read(length)


def _end_with_the_rank() -> None:
    """Keeps a helper that is still retrying from overwriting the files of the job's next launch."""
    hang_up = select.poll()
    hang_up.register(sys.stdin, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


def _serve() -> None:
    threading.Thread(target=_end_with_the_rank, daemon=True).start()
    while True:
        frames = _frames(sys.stdin.buffer)
        url = Url(**json.loads(next(frames)))
        try:
            with url.writing() as write:
                for frame in frames:
                    write(frame)
        except (TitanError, FileNotFoundError) as error:
            failure = error.failure if isinstance(error, TitanError) else Failure("error", str(error))
            print(failure.to_json(), flush=True)
            os._exit(1)
        print(flush=True)


if __name__ == "__main__":
    _serve()
