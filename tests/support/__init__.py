"""What the tests share: a scratch project, a terminal, and second opinions that use none of our code."""
