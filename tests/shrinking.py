"""Running `lowwater shrink` on the bytes of a model."""

from command_line import in_process


def shrinker(tmp_path, capfd):
    """A fixture, whose function returns the answer and the new file, if there is one."""

    def shrink(file, *flags, status=0):
        source, target = tmp_path / "in.tflite", tmp_path / "out.tflite"
        source.write_bytes(file)
        target.unlink(missing_ok=True)
        answer = in_process(capfd, "shrink", source, "-o", target, *flags)
        assert answer["status"] == status, answer["error"]
        assert target.exists() == (status == 0)
        return answer, target.read_bytes() if status == 0 else None

    return shrink
