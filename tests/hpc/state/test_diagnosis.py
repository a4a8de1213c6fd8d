import signal

import pytest

from hpc.state import diagnosis


def traceback(last):
    return f'Traceback (most recent call last):\n  File "x.py", line 1\n    y()\n{last}\n'


@pytest.mark.parametrize(
    ("output", "returncode", "kind", "text"),
    [
        (traceback("KeyError: 'x'"), 1, "repeats", "KeyError: 'x'"),
        ("Input/output error, retrying\n" + traceback("KeyError: 'x'"), 1, "repeats", "KeyError"),
        (traceback("torch.OutOfMemoryError: CUDA out of memory."), 1, "repeats", "more GPUs"),
        (traceback("Last error:\nFailed to CUDA calloc 8 bytes"), 1, "repeats", "more GPUs"),
        (traceback("RuntimeError: CUDA error: uncorrectable ECC error"), 1, "machine", "faulty"),
        (traceback("RuntimeError: Connection closed by peer [a]:1"), 1, "echo", "lost the other"),
        (traceback("OSError: [Errno 116] Stale file handle"), 1, "shared", "storage"),
        (
            "error: the loss is nan.\n       Lower optim.lr.\n",
            1,
            "repeats",
            "nan.\nLower optim.lr.",
        ),
        ("error: rank 2 (b) never arrived, in 9 s.\n", 1, "startup", "never arrived"),
        ("FATAL:   could not open image\n", 255, "repeats", "container.image"),
        ("", -signal.SIGKILL, "machine", "killed by SIGKILL"),
        ("", 128 + signal.SIGBUS, "machine", "killed by SIGBUS"),
        (traceback("DistBackendError: x\nLast error:\nNo luck"), 1, "repeats", "failed: No luck"),
        (traceback("RuntimeError: Read error: No route to host"), 1, "shared", "network"),
        ("bye\n", 3, "repeats", "status 3. Its last line: bye"),
    ],
)
def test_the_end_of_the_output_gives_the_cause(output, returncode, kind, text):
    cause = diagnosis.diagnose(output, returncode)
    assert cause.kind == kind
    assert text in cause.text


def test_a_kill_for_memory_would_repeat():
    cause = diagnosis.diagnose("", -signal.SIGKILL, out_of_memory=True)
    assert (cause.kind, "cluster.mem_gb" in cause.text) == ("repeats", True)
