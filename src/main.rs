fn main() -> std::process::ExitCode {
    agentguard::main()
}
