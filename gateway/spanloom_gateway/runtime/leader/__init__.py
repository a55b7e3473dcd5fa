"""Leader election, the leader's deciding loop, and the relay of commands from followers."""
