"""Converts the tiny model to GGUF, llama.cpp's format, without the usual need for torch."""

import json

import gguf
import ml_dtypes  # noqa: F401  (importing it teaches numpy the weights' type, bfloat16)
import numpy
from safetensors import safe_open

_EIGHT_BIT = gguf.GGMLQuantizationType.Q8_0


def convert(folder, destination):
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(destination, gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.LLAMA])
    _add_shape(writer, config)
    _add_tokenizer(writer, config, json.loads((folder / "tokenizer.json").read_bytes()))
    _add_weights(writer, config, folder / "model.safetensors")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer, config):
    for key, add in {
        "num_hidden_layers": writer.add_block_count,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "max_position_embeddings": writer.add_context_length,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "rope_theta": writer.add_rope_freq_base,
    }.items():
        add(config[key])


def _add_tokenizer(writer, config, tokenizer):
    by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(by_id)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[number] for number in range(len(by_id))])
    writer.add_token_types(kinds)
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _add_weights(writer, config, path):
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    with safe_open(path, framework="numpy") as weights:
        for key in weights.offset_keys():
            tensor = weights.get_tensor(key).astype(numpy.float32)
            name = names[key.removesuffix(".weight")] + ".weight"
            if ".attn_q." in name or ".attn_k." in name:
                # Rotary pairs are half a head apart in the source, and neighbours in llama.cpp.
                rows = numpy.arange(len(tensor)).reshape(-1, 2, head_size // 2)
                tensor = tensor[rows.transpose(0, 2, 1).ravel()]
            if tensor.ndim == 1:
                writer.add_tensor(name, tensor)
            else:
                writer.add_tensor(name, gguf.quantize(tensor, _EIGHT_BIT), raw_dtype=_EIGHT_BIT)
