"""Writes the table that configs/forecast.yaml trains on: ten weeks of a made-up town's hourly use of power."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

HOURS = 10 * 7 * 24


def main() -> None:
    random = np.random.default_rng(0)
    hour = np.arange(HOURS)
    weather = np.convolve(random.standard_normal(HOURS + 95), np.hanning(96), "valid") / 2
    temperature = 6 + weather - 3 * np.cos(2 * np.pi * (hour - 3) / 24)
    at_work = np.exp(-(((hour % 24 - 13) / 5) ** 2)) * np.where(hour // 24 % 7 < 5, 1, 0.4)
    load = 520 + 160 * at_work - 9 * temperature + 8 * random.standard_normal(HOURS)
    times = (datetime(2024, 1, 1) + timedelta(hours=i) for i in range(HOURS))
    rows = (f"{time:%Y-%m-%d %H:%M},{a:.0f},{b:.1f}\n" for time, a, b in zip(times, load, temperature, strict=True))
    Path(__file__).with_name("load.csv").write_text("time,load,temperature\n" + "".join(rows))


if __name__ == "__main__":
    main()
