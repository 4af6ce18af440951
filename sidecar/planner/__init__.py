"""Pure arithmetic and policy: a launch and a host in, a plan out."""
