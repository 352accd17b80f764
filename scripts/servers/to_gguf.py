# /// script
# requires-python = ">=3.15"
# dependencies = ["gguf==0.19.0", "huggingface-hub==2.9.0", "numpy==2.6.0"]
# ///
"""Write SmolLM2-135M-Instruct as a GGUF file, without PyTorch: `uv run to_gguf.py OUTPUT_PATH`."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

MODEL_REPOSITORY_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download_file(file_name: str) -> bytes:
    return Path(hf_hub_download(MODEL_REPOSITORY_ID, file_name)).read_bytes()


def add_hyperparameters(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def add_tokenizer(writer: gguf.GGUFWriter, config: dict) -> None:
    tokenizer = json.loads(download_file("tokenizer.json"))
    id_by_token = tokenizer["model"]["vocab"]
    tokens = sorted(id_by_token, key=id_by_token.get)
    special_tokens = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special_tokens else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads(download_file("tokenizer_config.json"))["chat_template"])


def add_weights(writer: gguf.GGUFWriter, config: dict) -> None:
    weights_bytes = download_file("model.safetensors")
    data_offset = 8 + int.from_bytes(weights_bytes[:8], "little")
    tensor_name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    hidden_size = config["hidden_size"]
    half_head_size = hidden_size // config["num_attention_heads"] // 2
    for tensor_name, tensor_header in json.loads(weights_bytes[8:data_offset]).items():
        if tensor_name == "__metadata__":
            continue
        start_offset, end_offset = tensor_header["data_offsets"]
        bfloat16_bits = np.frombuffer(
            weights_bytes[data_offset + start_offset : data_offset + end_offset], "<u2"
        )
        weights = (bfloat16_bits.astype("<u4") << 16).view("<f4").reshape(tensor_header["shape"])
        if (
            "q_proj" in tensor_name or "k_proj" in tensor_name
        ):  # llama.cpp's RoPE pairs adjacent dimensions, not halves.
            weights = (
                weights.reshape(-1, 2, half_head_size, hidden_size).swapaxes(1, 2).reshape(weights.shape)
            )
        writer.add_tensor(
            tensor_name_map.get_name(tensor_name, (".weight",)),
            weights.astype("<f2") if weights.ndim > 1 else weights,
        )


def main(output_path: str) -> None:
    config = json.loads(download_file("config.json"))
    writer = gguf.GGUFWriter(output_path, "llama")
    for add_section in (add_hyperparameters, add_tokenizer, add_weights):
        add_section(writer, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(sys.argv[1])
