"""The released models that the rows use."""

MINILM, BERT_TINY = "sentence-transformers/all-MiniLM-L6-v2", "google/bert_uncased_L-2_H-128_A-2"
MODERNBERT, SMOLLM = "answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M"
GPT2 = "openai-community/gpt2"
