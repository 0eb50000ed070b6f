"""The embedding, the output layer with its loss, and what joins a depth of multi-token prediction to the one before."""

from collections.abc import Iterator

from perf_recipes.config.arithmetic import TP, padded_vocab_size, rounded_vocab_size
from perf_recipes.config.layers import has_compressed_attention
from perf_recipes.findings import Problem, Rule, must_divide
from perf_recipes.model import hyper_connections
from perf_recipes.model.context import Context, Matrix, Width
from perf_recipes.model.kernels import elementwise, linear, tensor_parallel
from perf_recipes.model.layers.base import Layer, Operation, Tensor
from perf_recipes.model.precision import FP32, output_format
from perf_recipes.model.work import Work

MTP_WIDTH = Rule("mtp-width", "impossible")


def _table(ctx: Context, module: str) -> Matrix:
    words = Width(padded_vocab_size(ctx.cfg), "vocab_size", ctx.tp)
    return Matrix(module, words, ctx.hidden, ctx.plain, ctx.plain)


class Embedding(Layer):
    """A lookup, whose gradient is as large as the table."""

    def matrices(self) -> list[Matrix]:
        return [_table(self.ctx, "embedding")]

    def multiply_adds(self) -> float:
        return 0

    def tensors(self) -> Iterator[Tensor]:
        yield Tensor("gradients", self._values(), self.ctx.plain.bytes, "workspace")

    def operations(self) -> Iterator[Operation]:
        yield Operation(elementwise(self.ctx, self._values(), 4, 10).add(tensor_parallel(self.ctx), 0.5))

    def _values(self) -> float:
        return (self.weights[0].outputs.local + self.ctx.tokens) * self.model.hidden_size


class Output(Layer):
    """The last norm, and for the model and each depth of multi-token prediction, the logits and their cross-entropy."""

    def matrices(self) -> list[Matrix]:
        return [_table(self.ctx, "output_layer")._replace(format=output_format(self.cfg))]

    def other_parameters(self) -> int:
        return self.ctx.norm_parameters(self.model.hidden_size) + hyper_connections.merge_parameters(self.ctx)

    def multiply_adds(self) -> float:
        """In Megatron-Bridge's count, the vocabulary is padded even where the model's is not."""
        return self._heads() * self.model.hidden_size * rounded_vocab_size(self.cfg)

    def tensors(self) -> Iterator[Tensor]:
        ctx, model, plain, words = self.ctx, self.model, self.ctx.plain.bytes, self.weights[0].outputs.local
        is_fused = model.cross_entropy_loss_fusion and model.cross_entropy_fusion_impl != "native"
        in_place, logits = is_fused or self.cfg.target.backend == "portable", ctx.tokens * words
        yield from hyper_connections.merge_tensors(ctx)
        yield Tensor("input, before and after its norm", 2 * ctx.stream, plain)
        yield Tensor("logits", self._heads() * logits, plain if in_place else FP32.bytes, "logits")
        gradients = ctx.tokens * model.hidden_size + (ctx.stream if model.sequence_parallel else 0)
        gradients += 0 if model.gradient_accumulation_fusion else words * model.hidden_size
        form = self.weights[0].format
        quantized = logits * form.both_ways if form.is_quantized else 0
        yield Tensor("gradients", gradients * plain + quantized, 1, "workspace")
        if not in_place and ctx.plain != FP32:
            yield Tensor("logits as they were made, or their gradient", logits, plain, "workspace")

    def operations(self) -> Iterator[Operation]:
        ctx, model, (table,) = self.ctx, self.model, self.weights
        passes = (5 if model.cross_entropy_fusion_impl == "te" else 14) if model.cross_entropy_loss_fusion else 26
        work = linear(ctx, table).add(elementwise(ctx, ctx.tokens * table.outputs.local, passes, 25))
        yield Operation(Work().add(work.add(tensor_parallel(ctx), 0.5), self._heads()))

    def _heads(self) -> int:
        return 1 + (self.model.mtp_num_layers or 0)


class MtpProjection(Layer):
    """The next token's embedding and the hidden state, each normed, are projected to one (DeepSeek-V3, section 2.2).

    With hyper-connections, each of the two has a matrix of its own, and every stream is projected.
    """

    def matrices(self) -> list[Matrix]:
        ctx, hidden = self.ctx, self.ctx.hidden
        if self.model.enable_mhc_connections:
            return [ctx.matrix(name, hidden._replace(ranks=ctx.tp), hidden) for name in ("e_proj", "h_proj")]
        return [ctx.matrix("eh_proj", hidden._replace(ranks=ctx.tp), hidden._replace(size=2 * hidden.size))]

    def other_parameters(self) -> int:
        return 3 * self.ctx.norm_parameters(self.model.hidden_size) + hyper_connections.merge_parameters(self.ctx)

    def multiply_adds(self) -> float:
        """Megatron-Bridge's count includes the norms, and leaves all of this out for a hybrid but DeepSeek-V4."""
        is_left_out = self.model.hybrid_layer_pattern is not None and not has_compressed_attention(self.cfg)
        return 0 if is_left_out else super().multiply_adds() + 3 * self.ctx.hidden.size

    def tensors(self) -> Iterator[Tensor]:
        ctx = self.ctx
        yield Tensor("inputs of the three norms", 3 * ctx.stream, ctx.plain.bytes)
        yield Tensor("joined input", ctx.stream + ctx.residual, self.weights[0].format.one_way)

    def operations(self) -> Iterator[Operation]:
        ctx = self.ctx
        matmuls = linear(ctx, self.weights[0])
        for of_streams in self.weights[1:]:
            matmuls.add(linear(ctx, of_streams), ctx.streams)
        yield Operation(matmuls.add(elementwise(ctx, ctx.stream, 23, 20)).add(tensor_parallel(ctx)))

    def constraints(self) -> Iterator[Problem]:
        return must_divide(self.cfg, MTP_WIDTH, "model.hidden_size", TP)
