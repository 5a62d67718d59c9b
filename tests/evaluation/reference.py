"""The benchmarks' rules as plain loops, to hold the fast scorer to. Rows are (frame, class, box[, score])."""


def overlap(a, b, extra=0):
    width, height = min(a[2], b[2]) - max(a[0], b[0]) + extra, min(a[3], b[3]) - max(a[1], b[1]) + extra
    shared = max(width, 0) * max(height, 0)
    areas = sum((box[2] - box[0] + extra) * (box[3] - box[1] + extra) for box in (a, b))
    return shared / (areas - shared) if shared else 0


def matches(truths, ranked, closeness, threshold, second_choice):
    taken, right = set(), []
    for detection in ranked:
        options = [n for n in range(len(truths)) if not (second_choice and n in taken)]
        best = max(options, key=lambda n: closeness(detection, truths[n]), default=None)
        right.append(best is not None and best not in taken and closeness(detection, truths[best]) >= threshold)
        if right[-1]:
            taken.add(best)
    return right


def average_precision(right, truths, envelope):
    precisions = [sum(right[: n + 1]) / (n + 1) for n in range(len(right))]
    heights = [
        max(precisions[n:]) if envelope else (precisions[n] + (precisions[n - 1] if n else 1)) / 2
        for n in range(len(right))
    ]
    return sum(height for height, hit in zip(heights, right, strict=True) if hit) / truths


def frame_aps(truth, detections, protocol):
    act = protocol == "jhmdb"
    ranked = sorted(detections, key=lambda row: -row[3])
    if protocol == "ava":
        ranked = [row for n, row in enumerate(ranked) if sum(other[0] == row[0] for other in ranked[:n]) < 50]
    if not act:
        ranked = [row for row in ranked if row[2][0] < row[2][2] and row[2][1] < row[2][3]]

    def closeness(found, true):
        return overlap(found[2], true[2], int(act)) if found[0] == true[0] else -1

    aps = {}
    for label in sorted({row[1] for row in truth}):
        truths, mine = ([row for row in rows if row[1] == label] for rows in (truth, ranked))
        thresholds = (0.5, 0.6, 0.75) if protocol == "hie" else (0.5,)
        each = [average_precision(matches(truths, mine, closeness, t, act), len(truths), not act) for t in thresholds]
        aps[label] = sum(each) / len(each)
    return aps


def tube_overlap(found, true):
    """Tubes are (video, {frame: box})."""
    shared = found[1].keys() & true[1].keys() if found[0] == true[0] else set()
    if not shared:
        return 0
    in_space = sum(overlap(found[1][frame], true[1][frame], 1) for frame in shared) / len(shared)
    return in_space * len(shared) / len(found[1].keys() | true[1].keys())
