"""The families by their `model_type`. Export takes the first one that computes the model."""

from gptbert.hub.families import bert, gpt2, gpt_neox, llama, modernbert

FAMILIES = {
    "gpt2": gpt2.GPT2,
    "openai-gpt": gpt2.GPT1,
    "bert": bert.BERT,
    "roberta": bert.ROBERTA,
    "xlm-roberta": bert.XLM_ROBERTA,
    "camembert": bert.CAMEMBERT,
    "distilbert": bert.DISTILBERT,
    "llama": llama.LLAMA,
    "qwen3": llama.QWEN3,
    "eurobert": llama.EUROBERT,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "modernbert": modernbert.ENCODER,
    "modernbert-decoder": modernbert.DECODER,
}
