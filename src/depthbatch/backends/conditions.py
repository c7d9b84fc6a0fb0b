"""How a queued row depends on whether the token at its place has run its last loop."""

ALWAYS = 0
IF_DONE = 1
UNLESS_DONE = 2
NEXT_IF_DONE = 3  # it runs either way, and if so, as the next position's first loop
