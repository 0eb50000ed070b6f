"""Constructed Megatron logs, written against a clock, so that a test knows where each second went."""

import datetime

START = datetime.datetime(2026, 3, 1, 12, tzinfo=datetime.UTC)


class Log:
    def __init__(self, total=50, batch=512, world=64):
        self.lines, self.now, self.total, self.batch, self.world = [], 0.0, total, batch, world

    def say(self, text, after=0.0):
        self.now += after
        self.lines.append(f"[{START + datetime.timedelta(seconds=self.now):%Y-%m-%d %H:%M:%S.%f}] {text}")
        return self

    def raw(self, *lines):
        self.lines += lines
        return self

    def start(self, after=0.0, setup=10.0, resume=None):
        self.say(f"using world size: {self.world}, data-parallel size: {self.world}", after)
        self.now += setup
        if resume is not None:
            self.raw(f"  successfully loaded checkpoint from /ckpt [ t 1/1, p 1/1 ] at iteration {resume}")
        return self

    def steps(self, first, last, seconds=2.0, every=1, loss=None, norm="1.250", skipped=0, nan=0, tflops=500.0):
        for step in range(first, last + 1, every):
            taken = seconds(step) if callable(seconds) else seconds
            fields = [
                f"iteration {step:8d}/{self.total:8d}",
                f"consumed samples: {step * self.batch:12d}",
                f"elapsed time per iteration (ms): {taken * 1000:.1f}",
                f"throughput per GPU (TFLOP/s/GPU): {tflops * 2 / taken:.1f}",
                f"global batch size: {self.batch:5d}",
                f"lm loss: {loss or format(2 + 10 / step**0.3, '.6E')}",
                f"loss scale: 1.0 | grad norm: {norm}",
                f"number of skipped iterations: {skipped:3d} | number of nan iterations: {nan:3d} |",
            ]
            self.say(" | ".join(fields), taken * every)
        return self

    def save(self, step, seconds):
        self.say(f"saving checkpoint at iteration {step:7d} to /ckpt in torch_dist format")
        return self.say(f"successfully saved checkpoint from iteration {step:7d} to /ckpt", seconds)

    def write(self, folder, name="run.log"):
        (path := folder / name).write_text("\n".join(self.lines) + "\n", encoding="utf-8")
        return path


def healthy(seconds=2.0, **options):
    log = Log(**options)
    return log.start().steps(1, log.total, seconds)
