"""What a batch is: examples, packed into rows, laid out as one rank's micro-batches. It knows no module of K3's."""
