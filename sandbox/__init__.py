"""What runs inside a sandbox. Standard library only, and nothing from the host's package.

    keeper      ends every process below it when told to, or when the host goes away
      tracer    observes the command, outside its Landlock domain
        command the agent or a check, confined

The host's side of the conversation is supervisor/backends.
"""
