"""A long curve is drawn with fewer points."""

from purestep.reports.charts import thin_out


def test_a_thinned_curve_keeps_every_spike():
    for length in (501, 1234, 100_000):
        points = [(step, {77: 9.0, length - 3: -9.0}.get(step, 1 / step)) for step in range(1, length + 1)]
        kept = thin_out(points)
        assert {points[0], (77, 9.0), (length - 3, -9.0), points[-1]} <= set(kept) <= set(points)
        assert kept == sorted(kept) and len(kept) <= 502
