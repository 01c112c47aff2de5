//! What MySQL lacks.

use lock_any::{DistributedLockExt, ErrorKind};
use lock_testkit::{Backend, Setup};

use super::both_servers::{refusal, sql};
use crate::common::kit;

#[test]
fn user_logs_in_with_ed25519() {
    kit(Setup::new(Backend::MySql).config("--plugin-load-add=auth_ed25519")).run(async |kit| {
        sql(kit, "GRANT ALL ON shop.* TO app@'127.0.0.1' IDENTIFIED VIA ed25519 USING PASSWORD('secret')");
        let url = kit.url("").replace("admin@", "app:secret@");
        kit.connect(url.clone()).await.unwrap().lock("a").await.unwrap().release().await.unwrap();
        refusal(kit, url.replace("secret", "wrong"), ErrorKind::PermissionDenied, "app").await;
    });
}
