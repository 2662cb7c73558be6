import json
from itertools import combinations
from pathlib import Path

from matplotlib.figure import Figure

from minivllm_reports.document import frontier
from minivllm_reports.point_labels import PointLabel, place_labels
from minivllm_reports.terminal import plain_text
from minivllm_reports.views import view

SWEEP = Path(__file__).parents[1] / "release/1/records/bench.sweep.json"


def test_a_frontier_by_hand():
    points = [(1, 5), (1, 6), (2, 5), (3, 2), (4, 9)]
    assert frontier(points) == [(1, 5), (3, 2)]
    assert frontier(points, high_y=True) == [(1, 6), (4, 9)]
    assert frontier(points, high_x=True) == [(3, 2), (4, 9)]


def test_labels_at_one_place_do_not_collide():
    figure = Figure()
    axes = figure.subplots()
    place_labels(figure, axes, [PointLabel(0.5, 0.5, f"label {n}", "black") for n in range(5)])
    boxes = [text.get_window_extent() for text in axes.texts if text.get_text()]
    assert len(boxes) == 5 and not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_a_sweep_marks_its_frontier_and_its_objective():
    record = json.loads(SWEEP.read_text())
    point = record["points"][0]
    record["points"] = [
        point
        | {"name": f"block_size={size}", "values": {"block_size": size}}
        | {"run": point["run"] | {"output_throughput": speed, "p90_ttft_ms": ttft}}
        for size, speed, ttft in [(8, 100, 10), (16, 200, 40), (32, 150, 45), (64, 300, 900)]
    ]
    for point in record["points"]:
        point["run"]["objectives_ms"] = {"ttft": 50}
    document = view(record)
    assert [row[0] for row in document.tables[0].rows] == ["8 *", "16 *", "32", "64 *"]
    assert "meets the objectives at p90 is block_size=16" in document.conclusion
    assert "|: objective, 50 ms" in plain_text(document)
