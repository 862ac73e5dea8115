"""Train an LSTM by elastic averaging, with validation and early stopping.

    cd examples/lstm
    platoon-launcher lstm -D cpu cpu                     # asynchronous
    platoon-launcher lstm -D cpu cpu -w --synchronous

The table of validations is in PLATOON_LOGS/lstm/*/controller.out.
"""

import sys
import time

from channel import Controller


class LSTMController(Controller):
    """Answers "next" with train, validate or stop."""

    def __init__(self, validate_every, patience, max_samples, **options):
        super().__init__(**options)
        self.validate_every, self.patience, self.max_samples = validate_every, patience, max_samples
        self.samples = self.validated_at = self.worse_in_a_row = 0
        self.best = {"loss": float("inf"), "accuracy": 0.0}
        self.first = self.last = None  # The time and the count when all had begun, and now.
        self.begun = set()

    def handle_control(self, req, worker_id, req_info):
        if req == "validated":
            return self.record(worker_id, req_info)
        self.samples += req_info
        if req_info:
            self.begun.add(worker_id)
        if len(self.begun) == len(self._devices):
            self.last = time.perf_counter(), self.samples
            self.first = self.first or self.last
        if self.worse_in_a_row >= self.patience or self.samples >= self.max_samples:
            return "stop"
        if self.samples - self.validated_at >= self.validate_every:
            self.validated_at = self.samples
            return "validate"
        return "train"

    def record(self, worker_id, score):
        better = score["loss"] < self.best["loss"]
        self.worse_in_a_row = 0 if better else self.worse_in_a_row + 1
        self.best = score if better else self.best
        print(f"{self.samples:8}  {worker_id:6}  {score['loss']:6.4f}  {score['accuracy']:8.2%}")

    def summary(self):
        reason = "early" if self.worse_in_a_row >= self.patience else "at the limit"
        print(f"Stopped {reason}, with a best accuracy of {self.best['accuracy']:.2%}")
        if self.first != self.last:
            seconds, samples = (b - a for a, b in zip(self.first, self.last, strict=True))
            print(f"{samples / seconds:.0f} samples a second")


if __name__ == "__main__":
    parser = Controller.default_parser()
    parser.add_argument("--validate-every", type=int, default=6000, help="samples")
    parser.add_argument("--patience", type=int, default=4, help="validations with no gain")
    parser.add_argument("--max-samples", type=int, default=300_000)
    args = parser.parse_args()
    options = Controller.default_arguments(args)
    controller = LSTMController(args.validate_every, args.patience, args.max_samples, **options)
    print(" samples  worker    loss  accuracy")
    code = controller.serve()
    controller.summary()
    sys.exit(code)
