from nnlib.demo.digits import main

main()
