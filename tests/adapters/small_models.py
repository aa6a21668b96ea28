"""Small random transformers models, and helpers that compare their generations.

The weights are large, so that an error in the KV cache visibly changes the logits.
"""

import peft
import torch
import transformers

from attnd.transformers import attach

BASE_CONFIG = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
# One layer with a sliding window, and one with full attention.
MIXED_WINDOW_CONFIG = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
MLA_CONFIG = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 8,
}
# For Gemma-3n: the last two of six layers read the KV caches of earlier layers.
SHARED_KV_CONFIG = MIXED_WINDOW_CONFIG | {
    "num_hidden_layers": 6,
    "layer_types": MIXED_WINDOW_CONFIG["layer_types"] * 3,
    "num_kv_shared_layers": 2,
    "head_dim": 16,
    "vocab_size_per_layer_input": 101,
    "hidden_size_per_layer_input": 8,
    "laurel_rank": 4,
}
GEMMA_4_CONFIG = {key: value for key, value in SHARED_KV_CONFIG.items() if key != "laurel_rank"} | {
    "global_head_dim": 32
}


def make_model(model_type="llama", **overrides):
    """Returns a model with eager attention. Equal arguments give equal weights."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **BASE_CONFIG | overrides)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def make_batch(*lengths, seed=0):
    """Returns model inputs with a row of random token IDs for each length, padded on the left."""
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    ids = torch.randint(2, 101, mask.shape, generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def generate(model, inputs, **options):
    """Generates 12 tokens by default, with a fixed seed. The result includes logits and cache."""
    torch.manual_seed(1)
    return model.generate(
        **inputs,
        **{"max_new_tokens": 12} | options,
        output_logits=True,
        return_dict_in_generate=True,
    )


def assert_same_generation(actual, expected):
    torch.testing.assert_close(
        torch.stack(actual.logits), torch.stack(expected.logits), atol=2e-4, rtol=0
    )
    assert torch.equal(actual.sequences, expected.sequences)


def assert_generation_matches_eager(client, model, inputs, **options):
    """Generates before and after attaching `model`, compares both, and returns the second."""
    expected = generate(model, inputs, **options)
    attach(model, client)
    actual = generate(model, inputs, **options)
    assert_same_generation(actual, expected)
    return actual


def make_prompt(*parts):
    """Concatenates tensors of IDs, or results of `make_batch`, into inputs with no padding."""
    ids = torch.cat([part if torch.is_tensor(part) else part["input_ids"] for part in parts], dim=1)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def add_lora(model, **options):
    """Adds the adapters "default" and "other", which differ, and returns the PeftModel."""
    torch.manual_seed(2)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, **options)
    peft_model = peft.get_peft_model(model, config)
    peft_model.add_adapter("other", config)
    return peft_model.eval()


def make_qwen_vl():
    """Returns Qwen2.5-VL, and a prompt with an image that makes its `rope_deltas` nonzero."""
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    vision_config = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen2_5_VLConfig(
        text_config=BASE_CONFIG | {"vocab_size": 105, "rope_parameters": rope},
        vision_config=vision_config | {"out_hidden_size": 64, "patch_size": 2, "window_size": 8},
        image_token_id=101,
        video_token_id=102,
        vision_start_token_id=103,
        vision_end_token_id=104,
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    ).eval()
    ids = torch.tensor([[103] + [101] * 16 + [104, 7]])
    return model, make_prompt(ids) | {
        "mm_token_type_ids": (ids == 101).int(),
        "pixel_values": torch.randn(64, 24),
        "image_grid_thw": torch.tensor([[1, 8, 8]]),
    }


def make_gemma_3_with_vision():
    """Returns Gemma-3. Each image has 16 by 16 pixels, and occupies 16 tokens with ID 100."""
    torch.manual_seed(0)
    vision_config = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.Gemma3Config(
        text_config=BASE_CONFIG | MIXED_WINDOW_CONFIG | {"head_dim": 16},
        vision_config=vision_config | {"image_size": 16, "patch_size": 4},
        mm_tokens_per_image=16,
        image_token_index=100,
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    ).eval()
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model
