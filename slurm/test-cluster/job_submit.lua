-- The test cluster's submit filter. Its rules are of the kinds that large sites have.

function slurm_job_submit(job, partitions, uid)
    local long = job.time_limit ~= slurm.NO_VAL and job.time_limit > 24 * 60
    if long and job.partition == nil then
        job.partition = "gpu"
    end
    if job.account == "other" and job.comment == nil then
        slurm.log_user("Jobs of this account must name their project with --comment.")
        return slurm.ERROR
    end
    if job.comment == "whole-nodes" and job.tres_per_node ~= nil then
        slurm.log_user("This project gets whole nodes, and must not ask for GPUs.")
        return slurm.ERROR
    end
    return slurm.SUCCESS
end

function slurm_job_modify(job, record, partitions, uid)
    return slurm.SUCCESS
end
