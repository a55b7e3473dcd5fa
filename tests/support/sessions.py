"""What `exec` must do with either backend. `spawn` starts the `spanloom` command, with Popen's keywords."""

import fcntl
import os
import select
import subprocess
import termios
import time

from tests.support.up import PATIENCE_S

PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


class Screen:
    """A person's terminal, with a command running in it."""

    def __init__(self, spawn, *arguments):
        self._master, slave = os.openpty()
        termios.tcsetwinsize(slave, (31, 97))
        ends = dict.fromkeys(PIPES, slave)
        self.process = spawn(
            *arguments,
            **ends,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)
        self._shown = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()
        os.close(self._master)

    def type(self, text):
        os.write(self._master, text.encode())

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._master, (rows, columns))

    def expect(self, text):
        deadline_s = time.monotonic() + PATIENCE_S / 4
        while text.encode() not in self._shown:
            assert select.select([self._master], [], [], max(deadline_s - time.monotonic(), 0))[0], (
                self._shown
            )
            self._shown += os.read(self._master, 4096)
        self._shown = self._shown.partition(text.encode())[2]


def check_pipes(spawn, job):
    data, script = os.urandom(700_000), "cat; echo $NODE_RANK >&2; exit 7"
    with spawn("exec", job, "--worker", "1", "--", "sh", "-c", script, **PIPES) as process:
        stdout, stderr = process.communicate(data, timeout=PATIENCE_S)
    assert (stdout == data, stderr, process.returncode) == (True, b"1\n", 7)


def check_terminal(spawn, job):
    with Screen(spawn, "exec", job) as screen:
        screen.type('until [ "$(stty size)" = "31 97" ]; do sleep 0.1; done; echo sized-$((1+1))\n')
        screen.expect("sized-2")
        screen.resize(40, 120)
        screen.type('until [ "$(stty size)" = "40 120" ]; do sleep 0.1; done; echo sized-$((1+2))\n')
        screen.expect("sized-3")
        screen.type("sh -c 'echo asleep-$((2+2)); exec sleep 999'\n")
        screen.expect("asleep-4")
        screen.type("\x03")
        screen.expect("^C")
        screen.type("exit $?\n")
        assert screen.process.wait(PATIENCE_S) == 130


def start_sleeper(spawn, job):
    """Returns the client, and the id of a process that its command has left in the background."""
    process = spawn("exec", job, "--", "sh", "-c", "sleep 999 & echo $!; wait", **PIPES)
    return process, int(process.stdout.readline())
