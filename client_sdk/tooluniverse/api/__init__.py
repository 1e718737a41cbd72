"""The methods of `ToolUniverse`, as one mixin class per topic."""
