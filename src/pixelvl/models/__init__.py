"""`VisionLanguageModel`, the one interface to every model, and all that differs between kinds of model."""
