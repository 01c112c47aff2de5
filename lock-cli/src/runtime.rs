use crate::failure::Failure;

pub(crate) fn block_on<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // Dropping it would wait for a name lookup that hangs.
    runtime.shutdown_background();
    outcome
}
