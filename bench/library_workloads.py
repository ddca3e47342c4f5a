"""Libraries that allocate often: `library_workloads.py NAME STEPS` prints the seconds that its steps took."""

from __future__ import annotations

import io
import sys
from typing import Any

import numpy as np
import torch
from workloads import Step, time_steps

RANDOM = np.random.default_rng(0)


def numba_compiling() -> Step:
    import numba

    def step() -> object:
        def smooth(values: Any) -> float:
            return float(sum([np.sqrt(values[i : i + 4]).mean() for i in range(len(values) - 4)]))

        return numba.njit(smooth)(RANDOM.random(200_000))

    return step


def opencv_features() -> Step:
    import cv2

    image = cv2.GaussianBlur(RANDOM.integers(256, size=(480, 640), dtype=np.uint8), (5, 5), 0)
    detector = cv2.ORB_create()

    def step() -> object:
        contours, _ = cv2.findContours(cv2.Canny(image, 20, 60), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        return [cv2.convexHull(contour) for contour in contours], detector.detectAndCompute(image, None)

    return step


def sklearn_clustering() -> Step:
    from sklearn.cluster import DBSCAN, KMeans

    points = RANDOM.random((1500, 10))
    return lambda: (DBSCAN(eps=0.6).fit(points), KMeans(20, n_init=3, random_state=0).fit(points))


def polars_grouping() -> Step:
    import polars as pl

    table = pl.DataFrame({"key": RANDOM.integers(2000, size=50_000), "value": RANDOM.random(50_000)})
    return lambda: [part["value"].to_numpy().std() for _, part in table.group_by("key")]


def pandas_csv() -> Step:
    import pandas as pd

    table = pd.DataFrame({"key": RANDOM.integers(500, size=50_000), "value": RANDOM.random(50_000)})
    return lambda: pd.read_csv(io.StringIO(table.to_csv())).groupby("key")["value"].apply(lambda part: part.abs().max())


def main() -> None:
    name, steps = sys.argv[1:]
    torch.ones(1)
    print(time_steps(globals()[name](), int(steps)))


if __name__ == "__main__":
    main()
