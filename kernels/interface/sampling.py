"""The operations on a step's logits, which are float32 [rows, vocabulary]."""

from abc import abstractmethod

from torch import Tensor

from shoal.kernels.interface.device import DeviceOps


class SamplingOps(DeviceOps):
    """Masks logits, samples tokens and computes logprobs."""

    @abstractmethod
    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """Sets to -inf the logits whose bit is 0, in each of the given `rows` [count].

        `masks` is uint8 [count, at least vocabulary / 8], with the low bit of each byte first.
        """

    @abstractmethod
    def sample(self, logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        """Returns an int32 token for each row, or -1 for a row that has a NaN or no finite maximum.

        `settings` is float32 [rows, 4]: temperature, top-k, top-p and min-p. `keys` is int64 [rows]. A token's random
        noise depends only on its id and its row's key.
        """

    @abstractmethod
    def compute_logprobs(self, logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, Tensor]:
        """Returns float32 logprobs and int32 token ids, both [rows, 1 + alternatives].

        The first column is for the row's entry in `tokens` [rows], with its rank in place of its id. The other columns
        are the most likely tokens, best first; the lower id wins a tie.
        """

    @abstractmethod
    def log_normalizers(self, logits: Tensor) -> Tensor:
        """Returns each row's log-sum-exp as float32 [rows]: to the bit, what `compute_logprobs` subtracts."""
