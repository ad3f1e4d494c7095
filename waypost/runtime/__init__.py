"""What runs below everything else: deadlines, sockets, signals, memory and starting Ray. It never imports torch."""
