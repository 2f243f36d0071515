"""The server's side of each wire format. It shares no code with the client's, so that each checks the other."""
