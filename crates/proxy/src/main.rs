fn main() -> anyhow::Result<()> {
    agentguard_proxy::main()
}
