"""The ``nn.Module``s that users build: ZCH tables, and ``EmbeddingDict``."""
