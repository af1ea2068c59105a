import io
import re

from purestep.utils.progress import Progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_at_80_columns_the_bar_stays_and_no_number_is_cut(monkeypatch, caplog):
    caplog.set_level("INFO", "purestep")
    monkeypatch.setattr("sys.stderr", Terminal())
    monkeypatch.setattr("tqdm.std._screen_shape_wrapper", lambda: lambda file: (79, 24))
    with Progress("scst", 600, "steps") as progress:
        progress.advance(300)
        progress.report("  ".join(f"{name} 0.1234" for name in ("reward", "loss", "entropy", "baseline")))
        line = str(progress._bar)
    assert len(line) < 80
    assert re.fullmatch(r"scst 300/600 \|\S{4} {4}\| .* left(, \w+ 0\.1234)+ *", line) and "reward" in line
