"""Chat templates: their response format and thinking mode, and the token sequences that they give."""
