"""What a stock kubelet needs beyond reads: its writes, tokens and logs."""
