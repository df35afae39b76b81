from genk8s.main import main

main()
