"""How models write tool calls and reasoning, as data. Readers and grammars both follow it."""
