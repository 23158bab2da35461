"""Running the `lowwater` command."""

import json
import random
import subprocess
import sys

from lowwater import _core


def command(*arguments, status=0):
    """The JSON answer of the command, run as a user would."""
    line = [sys.executable, "-m", "lowwater", *map(str, arguments), "--json"]
    result = subprocess.run(line, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def in_process(capfd, *arguments):
    """The same without starting Python, for many small cases. A panic raises."""
    capfd.readouterr()
    status = _core.main(["lowwater", *map(str, arguments), "--json"])
    return json.loads(capfd.readouterr().out) | {"status": status}


def corruptions(data, count, seed):
    """Copies of `data`, each cut short or with a few bytes changed."""
    rng = random.Random(seed)
    for _ in range(count):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            near = (damaged[at] + rng.choice([-1, 1, -4, 4])) % 256
            damaged[at] = rng.choice([0, 1, 0x7F, 0xFF, near, near, rng.randrange(256)])
        yield bytes(damaged[: rng.randrange(len(data))] if rng.random() < 0.05 else damaged)
