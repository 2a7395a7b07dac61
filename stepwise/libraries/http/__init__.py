"""HTTP clients. `wire` has the policy, `replies` the scout's view, and each tap one client's details."""
