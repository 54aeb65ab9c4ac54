"""Read the Q/DQ pairs of a ModelProto."""

from onnx.numpy_helper import to_array

WEIGHTED = ("Conv", "Gemm", "MatMul")


class Pairs:
    def __init__(self, model):
        self.nodes = list(model.graph.node)
        self.constants = {tensor.name: to_array(tensor) for tensor in model.graph.initializer}
        self.producers = {name: node for node in self.nodes for name in node.output}

    def of(self, *op_types):
        return [node for node in self.nodes if node.op_type in op_types]

    def node(self, name):
        return next(node for node in self.nodes if node.name in (name, f"{name}_quant"))

    def source(self, node, index=0):
        """The type of the node that writes an input; "" for a constant or a model input."""
        producer = self.producers.get(node.input[index])
        return producer.op_type if producer else ""

    def is_paired(self, node, index=0):
        return self.source(node, index) == "DequantizeLinear"

    def behind(self, node, index):
        """The levels (None for an activation), scale and zero point of an input."""
        return [self.constants.get(name) for name in self.producers[node.input[index]].input]

    def readers(self, node):
        return [other for other in self.nodes if node.output[0] in other.input]

    def quantized_layers(self):
        nodes = (node for node in self.of(*WEIGHTED) if self.is_paired(node, 1))
        return {node.name.removesuffix("_quant") for node in nodes}

    def parameters(self, index):
        return [self.constants[n.input[index]] for n in self.of("DequantizeLinear")]

    def activations(self, index):
        return [self.constants[n.input[index]] for n in self.of("QuantizeLinear")]
