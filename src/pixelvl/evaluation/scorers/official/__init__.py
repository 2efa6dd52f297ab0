"""Official benchmark scoring rules. They are used only when selected by name, and do not extract the answer."""
