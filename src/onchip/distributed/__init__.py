"""One job on many hosts: who takes part, how they agree, and how they end when one is lost."""
